import http.client


def get(port, path, method="GET", **headers):
    """(status, text), or (None, "") if nothing listens."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode(errors="replace")
    except ConnectionRefusedError:
        return None, ""
    finally:
        connection.close()
