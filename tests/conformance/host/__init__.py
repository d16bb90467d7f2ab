"""A differential fuzzer for guards and for the tape.

`grammar` reads the tables in rules/. From them `generate` composes a script that changes Python
state between calls, and `tape` one whose step counts, logs or samples. `compare` runs a script
eagerly and in one of the `ways`, and `choices` shrinks one that fails.
"""
