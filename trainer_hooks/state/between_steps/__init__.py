"""Finding and undoing what a script does to its state outside its steps."""
