"""Works on single TVM functions: their keys, traces, targets and builds."""
