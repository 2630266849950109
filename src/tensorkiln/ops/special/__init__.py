"""Operators with algorithms of their own: sort, scan, FFT, random numbers, NMS and decision trees."""
