from opserve_service.cli import main

main()
