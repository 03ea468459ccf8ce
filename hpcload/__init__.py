from hpcload.comm.world import init
