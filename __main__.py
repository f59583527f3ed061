"""What `pulumi up` runs. The program itself is infra/program.py in the meshpod package."""

from infra.program import main

main()
