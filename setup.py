from glob import glob

from setuptools import find_namespace_packages, setup

# `iotdb` and the levels down to `inference` belong to the IoTDB client and to AINode.
# Shipping only our leaves lets the wheel merge with theirs and uninstall cleanly.
setup(
    packages=find_namespace_packages(
        include=["ainode_batching*", "iotdb.ainode.core.inference.*"],
        exclude=["*.__pycache__"],
    ),
    package_data={
        "": ["py.typed"],
        "ainode_batching._run": ["*.jinja"],
        "ainode_batching._sql.java": ["*.java"],
    },
    data_files=[
        ("share/ainode-batching", glob("conf/*.*")),
        ("share/ainode-batching/monitoring", glob("conf/monitoring/*")),
    ],
)
