"""Letting a script write as it always does, and putting every file back afterwards.

`hooks` and `native_writers` learn of each change before it is made. `recorder` keeps what the
change would destroy, and writes to a `journal` that all of the script's processes share.
`restore` plays the journal backwards, and `lifetime` holds it all together.
"""
