"""What a stack would declare, worked out with no cloud, and how two commits differ in it."""
