"""From a plan to a running llama.cpp: arguments, launch and supervision."""
