"""What the machine has: NVML, host RAM, and described rigs."""
