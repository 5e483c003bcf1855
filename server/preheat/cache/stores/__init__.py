"""The tiers below the device. A store is called from its tier's threads, never from the scheduler's."""
