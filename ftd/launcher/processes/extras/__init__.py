"""Preloads modules besides torch: those of `--preload`, and what a framework's script imports.

The parts, of which each imports only those below it:

    preloader  in the fork server: imports the steps, and drops what a fork would get wrong
    handover   in a trainer: hands the modules over as the script asks for them
    watch      observes an import
    steps      what to import, from the script's source
    log        what a trainer tells the fork server
    probes     the state of the process that an import must leave alone
    replays    what each trainer repeats of an import
    ranks      libraries whose copy of the rank is put right in each trainer
    batch      what one import did
"""
