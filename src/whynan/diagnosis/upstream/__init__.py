"""Following one operand element back through finite values, to the lines that set a failure up.

`elements` takes one step back, `chain` takes them all, and `mechanisms` says what one op did to the value.
`roots` names the weight or the data at the chain's end, and `precursors` chooses the lines to show.
"""
