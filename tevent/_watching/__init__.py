"""What a hook does about the run that it records: rules, stops and captures."""
