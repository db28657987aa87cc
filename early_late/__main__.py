from early_late.cli.main import main

main()
