"""What an engineer can ask of a fleet. Commands, pages and the API all make these calls."""
