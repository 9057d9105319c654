from sb3_npg.zoo.cli import main

main()
