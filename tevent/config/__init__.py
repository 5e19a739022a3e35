"""What to record and when: modes, schedules, reductions, collections and the JSON file."""
