"""Loading stored variables on request, without running a cell or validating its inputs."""
