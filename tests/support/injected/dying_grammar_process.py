"""The first grammar process is killed before it is ready."""


def patch_router():
    from plimsoll_router.grammar import processes

    plain_spawn = processes.spawn_child

    def spawn_and_kill(*arguments, **options):
        processes.spawn_child = plain_spawn
        process, connection = plain_spawn(*arguments, **options)
        process.kill()
        return process, connection

    processes.spawn_child = spawn_and_kill
