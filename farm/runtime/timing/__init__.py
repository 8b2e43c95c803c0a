"""Times an unchanged program from the inside: its start-up, its steady work, and each kernel and compiled graph."""

TIMING_VARIABLE = "FARM_TIMING"  # names the folder of the log, and so switches the timing on
