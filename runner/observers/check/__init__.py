"""The check of rule 3: what changes in a loop, is read again, and is not saved.

`scopes` and `snapshot` find what the experiment can reach, and what of that has changed. `reading` follows the
source to tell what is read again. `checker` decides when to look, and `findings` words the result.
"""
