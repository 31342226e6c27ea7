"""Take the measurements that the judge asks for. No verdict is made here."""
