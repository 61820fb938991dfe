"""Compares ggplan's splits, and the time that it takes to find them, with llama.cpp's --fit."""
