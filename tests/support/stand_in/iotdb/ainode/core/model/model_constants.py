from enum import Enum

ModelCategory = Enum("ModelCategory", {"BUILTIN": "builtin", "USER_DEFINED": "user_defined"})
ModelStates = Enum("ModelStates", {"ACTIVE": "active", "ACTIVATING": "activating"})
