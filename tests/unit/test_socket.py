import socket
import threading

from csi_driver.rpc.server import free_socket


def test_a_socket_that_is_about_to_close_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr("csi_driver.rpc.server.LINGER_SECONDS", 60)
    path = tmp_path / "socket"
    with socket.socket(socket.AF_UNIX) as lingering:
        lingering.bind(str(path))
        lingering.listen()
        threading.Timer(0.3, lingering.close).start()
        assert free_socket(f"unix://{path}") == path
    assert not path.exists()
