"""Independent jobs, in this process, in others or on a cluster; and resuming a batch of them."""
