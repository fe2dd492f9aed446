from statekeep.cli import main

main()
