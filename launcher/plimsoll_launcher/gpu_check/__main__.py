from plimsoll_launcher.gpu_check.command import main

if __name__ == "__main__":
    main()
