"""The router's process: the step loop, the scheduler and the shards' client. It sees token ids."""
