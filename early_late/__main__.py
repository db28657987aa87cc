from early_late.cli import main

main()
