# The most that a stack's pod may cost, in dollars an hour.
default: 1000
stacks:
  v3-1024: 1100
  v3-2048: 2100
  a100-640: 3300
  a100-1024: 5200
