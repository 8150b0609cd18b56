"""The program's own loops: finding them on the stack, seeing each turn, and running a body again."""
