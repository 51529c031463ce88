from ckptd.daemon.main import main

main()
