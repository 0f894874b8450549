"""RVP: run Docker images on the idle GPUs and CPUs of home PCs."""
