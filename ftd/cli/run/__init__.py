"""`ftd run`: turns torchrun's options and ftd's own into the launcher's."""
