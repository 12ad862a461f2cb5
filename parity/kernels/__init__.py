"""Problems and solutions in the format of KernelBench, as ordinary cases."""
