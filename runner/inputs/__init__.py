"""What a run has read besides its own code: data, code from elsewhere, and packages. Imports no torch.

`audit` hears what a process opens, `recorder` turns that into lines of the `record`, and `background` hashes the files.
`recording` starts and ends those for one attempt. `changes` compares a stored record with what is there today.
"""
