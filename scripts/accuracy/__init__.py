"""Compares predicted memory with llama.cpp on simulated GPUs."""
