# Takes the place of your default accelerate config, which might choose an engine of its own.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
