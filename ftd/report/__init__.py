"""A job's history as one HTML page.

`reading` folds the ledger into a `timeline`, and `page` renders that with `charts` and `incidents`.
"""
