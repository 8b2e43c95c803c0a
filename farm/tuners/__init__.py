"""One folder per tuner, each behind `farm.tuners.protocol`."""
