"""The pulled folder and what applies it. Needs only the user's own torch, Triton or TVM."""
