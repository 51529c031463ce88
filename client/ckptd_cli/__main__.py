from ckptd_cli.main import main

main()
