from tests.api.suite import PublicNames


class TestPublicNames(PublicNames):
    environment = "mindspore"
