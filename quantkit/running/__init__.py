"""Run a checkpoint a block at a time, for calibration and `verify` alike."""
