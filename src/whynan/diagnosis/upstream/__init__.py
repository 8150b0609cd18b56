"""Following one operand element back through finite values, to the lines that set a failure up.

`elements` takes one step back, `mechanisms` says what one op did to the value, and `precursors` walks the
whole chain and chooses the lines to show.
"""
