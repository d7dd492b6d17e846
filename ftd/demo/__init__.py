"""`ftd demo`: a job on several local hosts, driven only through ftd's command line."""
