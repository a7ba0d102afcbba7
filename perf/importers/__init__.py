"""Outside results into the store.

`sources` gathers the files of each run, `recognise` hands a file to its reader in `formats`, `completion`
makes whole rows, `repeats` finds those that are here already, and `staging` previews and stores them.
"""
