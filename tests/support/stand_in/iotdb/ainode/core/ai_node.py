from .config import AINodeDescriptor

# Calling either would fail, so a start proves that the plugin replaced both.
AINodeRPCServiceHandler = AINodeRPCService = None


class AINode:
    def start(self):
        config = AINodeDescriptor().get_config()
        print(f"stand-in registers with {config.get_cluster_name()}", flush=True)
        config.set_ainode_id(7)
        service = AINodeRPCService(AINodeRPCServiceHandler(ainode=self))
        service.start()
        service.join()
