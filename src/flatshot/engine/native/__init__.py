"""Compiles a traced program into machine code for the CPU, in about a second and with no compiler installed.

Kernels are Python functions that run once, on stand-ins for numbers, and so write themselves out for LLVM.
"""
