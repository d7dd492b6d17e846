"""What the recovery benchmark and its trainer agree on."""

STEP_S = 0.05
LONG_SETUP_S = 15
SAVE_EVERY = 50  # steps, for the script without hooks
BALLAST_TENSORS = 256
COMPILE_VARIABLE = "BENCHMARK_COMPILES"
HURRY = "hurry"  # while the job's folder has this file, nothing is timed and set-ups are cut short
