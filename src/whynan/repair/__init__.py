"""Finding edits of the user's source that remove a finding's fault, and trying them.

`choose_fix` asks each of the `rewrites` for candidates, which pass a `trial` on the recorded operands.
`combine_fixes` merges the edits of one symptom's findings, and checks them with `verify_step`.
`script` reruns the user's whole script with the edits, for `whynan fix`.
"""
