"""Reading entries and events: timelines, followers, histories, replays and read models."""
